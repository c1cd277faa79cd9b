"""Types and JSON Schemas: the forms that a template, a grammar and a validator each need."""
