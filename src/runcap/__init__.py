"""Hard ceilings for LLM agents."""
