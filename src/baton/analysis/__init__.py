"""`baton compare`: a sweep's runs, grouped over their seeds. It only reads, and needs no torch."""
