"""Conversations: their layouts, chat templates and packing."""
