"""Shows a field that is `Annotated[int, check]` as a plain `int`, since its check is private."""

import griffe


class PlainTypes(griffe.Extension):
    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: object) -> None:
        attr.labels.difference_update({"instance-attribute", "class-attribute"})
        hint = attr.annotation
        if isinstance(hint, griffe.ExprSubscript) and str(hint.left) == "Annotated":
            attr.annotation = hint.slice.elements[0]
