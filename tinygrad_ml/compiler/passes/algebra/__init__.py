"""Graph passes that compute sums of products with less arithmetic or memory."""
