"""The ops whose elements depend on one another: scans, top-k, scatters and suppression."""
