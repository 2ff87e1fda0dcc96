"""Other libraries' envs in, and pipes out. Each file imports its library only when called."""
