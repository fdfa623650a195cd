"""One module a command. Each imports heavy libraries only once its input is checked."""
