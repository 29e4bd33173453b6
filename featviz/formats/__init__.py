"""Text, YAML, CSV, shell words and checkpoints: the formats that featviz reads and writes."""
