"""OpenAI's HTTP API over an installed model. The first rank takes the requests, and all ranks run an engine."""
