"""The library's own format, `.adm`, which holds any model or result."""
