"""The statements of a program. Each only binds a marker in the trace."""
