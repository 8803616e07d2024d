"""The TAAC PCVR baseline's dataset API."""
