"""`splat-hf probe`: the nine probes of the splat attention report."""
