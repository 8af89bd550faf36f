"""What every part of the rewrite shares: options, the report, patching and the batch's layout."""
