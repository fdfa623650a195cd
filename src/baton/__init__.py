"""Train GPT language models on preemptible clusters. `baton.api` is the Python interface."""

__version__ = "0.2.0"
