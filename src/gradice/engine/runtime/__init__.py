"""Running the IR on arrays with named axes."""
