"""Each input column's contribution to a row's score. Imports neither torchrec nor FBGEMM."""
