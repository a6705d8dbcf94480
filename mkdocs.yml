site_name: gradice
site_description: Gradients where backpropagation stops.

validation:
  omitted_files: warn
  anchors: warn

nav:
  - index.md
  - tutorial.md
  - Guides:
      - Programs:
          - simulators.md
          - plates.md
          - distributions.md
          - estimators.md
          - diagnostics.md
          - discontinuities.md
          - sequences.md
          - branches.md
          - marginals.md
          - particle-filters.md
      - Policies and language models:
          - policies.md
          - environments.md
          - generation.md
          - language-models.md
      - Evolution and unrolls:
          - evolution.md
          - unrolls.md
      - Models and training:
          - variables.md
          - state.md
          - objectives.md
          - training.md
          - checkpoints.md
          - ecosystem.md
      - coming-from.md
  - Reference:
      - reference.md
      - command-line.md
      - errors.md
      - performance.md
  - Internals:
      - architecture.md
      - writing-an-estimator.md
      - flip.md

markdown_extensions:
  - tables
  - toc

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options:
              warn_unknown_params: true
              warn_missing_types: false
              returns_multiple_items: false
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
