"""Conversations: the layouts of their records, and chat templates."""
