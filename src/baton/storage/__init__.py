"""Files that are shared or remote: the Hub, atomic writes and locks."""
