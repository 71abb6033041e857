"""The Python processes of one job: how they meet, compare their calls, and stay in step."""
