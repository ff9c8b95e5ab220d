"""What a run leaves on disk: state to resume from, and the trained student."""
