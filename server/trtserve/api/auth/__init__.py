"""Who may call the server: API keys, allowed hosts and TLS."""
