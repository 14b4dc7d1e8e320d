"""One key sends abusive inputs, singly and all at once, while another uses the same model."""
