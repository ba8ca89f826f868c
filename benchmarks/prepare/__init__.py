"""`tokenfeed prepare`: its speed beside engines and peers, its memory, and its checks."""
