"""Reading jaxprs, and the state of the current trace."""
