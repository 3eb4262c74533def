"""The published leaderboard's cells, which `saddlebench run leaderboard` reuses."""
