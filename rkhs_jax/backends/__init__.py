"""Device configuration, kernel products for each kind of hardware, and sharding."""
