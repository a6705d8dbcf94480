"""The trainer, with its batching, logging and run directories."""
