"""Small PDFs."""

import io

import pypdf
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject


def _dictionary(**entries):
    def value(one):
        return NameObject(f"/{one}") if isinstance(one, str) else one

    return DictionaryObject({value(key): value(one) for key, one in entries.items()})


def pdf(*pages, repeat=1, **encryption):
    """Each page shows its text `repeat` times."""
    writer, file = pypdf.PdfWriter(), io.BytesIO()
    font = _dictionary(Type="Font", Subtype="Type1", BaseFont="Helvetica")
    for text in pages:
        page, stream = writer.add_blank_page(600, 800), DecodedStreamObject()
        stream.set_data(b"BT /F1 12 Tf 50 700 Td (%s) Tj ET\n" % text.encode() * repeat)
        page[NameObject("/Resources")] = _dictionary(Font=_dictionary(F1=font))
        page.replace_contents(stream.flate_encode())
    if encryption:
        writer.encrypt(**encryption)
    writer.write(file)
    return file.getvalue()
