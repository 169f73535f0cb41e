"""Model and dataset cards, and pushing saved directories to the Hub."""
