"""Other libraries, each called in its fastest ordinary way. Import one only if it is installed."""
