"""From users' files to records, documents and an indexed corpus."""
