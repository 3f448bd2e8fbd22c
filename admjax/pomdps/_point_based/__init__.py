"""Lower bounds from backups at chosen beliefs."""
