"""Object stores for runs, bundles and outputs: their clients, retries and leases. Imports no torch."""
