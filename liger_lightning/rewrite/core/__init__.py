"""This package has what all of the rewrite shares: options, the report, patching and the batch's layout."""
