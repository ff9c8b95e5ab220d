"""What each `tt-ext` command and each recipe other than training does."""
