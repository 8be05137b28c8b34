"""Fill a store from a source: `list_segments`, `plan_catalog_changes`, then `encode_missing`."""
