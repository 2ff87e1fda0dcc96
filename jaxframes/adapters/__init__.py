"""Other libraries' envs in. Each file imports its library only when called."""
