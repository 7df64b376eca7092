"""Where messages and commands are typed."""
