"""`TextDataLoader`: text from files, a URL or the Hub, tokenised once."""
