"""All of Baton's use of Lightning's private API."""
