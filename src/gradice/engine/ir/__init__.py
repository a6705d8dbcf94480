"""The intermediate representation (IR) that the passes share, with its printer and verifier."""
