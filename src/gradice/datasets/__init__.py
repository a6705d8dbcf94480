"""The packaged digits, and readers for a user's images."""
