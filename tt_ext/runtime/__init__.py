"""The process: its device, its peers, its console and its files."""
