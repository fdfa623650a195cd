"""From a command line to running ranks: composing the config, preparing data, starting ranks."""
