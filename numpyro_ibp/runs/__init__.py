"""Running a template's chains for `fit`, by each method, and keeping their draws."""
