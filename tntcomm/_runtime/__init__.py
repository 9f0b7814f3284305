"""How a job starts and ends, and how its groups are opened."""
