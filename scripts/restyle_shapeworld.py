"""Write ShapeWorld with another palette, on a light background, with Spanish or Japanese descriptions.

Training on it tests that the relational model does not depend on English, on word order or on a black background.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

from latentlang.data.shapeworld.builder import load_shapeworld
from latentlang.data.shapeworld.concepts import COLOR_NAMES, RELATIONS, NounPhrase, SpatialConcept
from latentlang.data.shapeworld.scenes import SHAPES


class PaletteColor(NamedTuple):
    rgb: tuple[float, float, float]
    spanish_masculine: str
    spanish_feminine: str
    japanese: str


class Translation(NamedTuple):
    spanish: str
    japanese: str


BACKGROUND_RGB = (0.85, 0.82, 0.72)
PALETTE = [
    PaletteColor((0.95, 0.5, 0.05), "naranja", "naranja", "オレンジの"),
    PaletteColor((0.5, 0.1, 0.7), "morado", "morada", "紫の"),
    PaletteColor((0.0, 0.55, 0.55), "turquesa", "turquesa", "青緑の"),
    PaletteColor((0.4, 0.22, 0.05), "marrón", "marrón", "茶色の"),
    PaletteColor((0.95, 0.3, 0.6), "rosado", "rosada", "ピンクの"),
    PaletteColor((0.4, 0.65, 0.05), "verde", "verde", "緑の"),
    PaletteColor((0.05, 0.05, 0.1), "negro", "negra", "黒い"),
]
NOUN_TRANSLATIONS = [
    Translation("un cuadrado", "正方形"),
    Translation("un rectángulo", "長方形"),
    Translation("un triángulo", "三角形"),
    Translation("un pentágono", "五角形"),
    Translation("una cruz", "十字"),
    Translation("un círculo", "円"),
    Translation("un semicírculo", "半円"),
    Translation("una elipse", "楕円"),
    Translation("una figura", "図形"),
]
RELATION_TRANSLATIONS = [
    Translation("A la izquierda de", "左"),
    Translation("A la derecha de", "右"),
    Translation("Encima de", "上"),
    Translation("Debajo de", "下"),
]
COLOR_BY_NAME = dict(zip(COLOR_NAMES, PALETTE, strict=True))
NOUN_BY_SHAPE = dict(zip((*SHAPES, None), NOUN_TRANSLATIONS, strict=True))
TRANSLATION_BY_RELATION = dict(zip(RELATIONS, RELATION_TRANSLATIONS, strict=True))


def describe_in_spanish(concept: SpatialConcept) -> str:
    def format_phrase(phrase: NounPhrase) -> str:
        noun = NOUN_BY_SHAPE[phrase.shape].spanish
        if not phrase.color:
            return noun
        color = COLOR_BY_NAME[phrase.color]
        return f"{noun} {color.spanish_feminine if noun.startswith('una') else color.spanish_masculine}"

    relation = TRANSLATION_BY_RELATION[concept.relation].spanish
    return f"{relation} {format_phrase(concept.object)} hay {format_phrase(concept.subject)}."


def describe_in_japanese(concept: SpatialConcept) -> str:
    def format_phrase(phrase: NounPhrase) -> str:
        adjective = COLOR_BY_NAME[phrase.color].japanese if phrase.color else ""
        return adjective + NOUN_BY_SHAPE[phrase.shape].japanese

    relation = TRANSLATION_BY_RELATION[concept.relation].japanese
    return f"{format_phrase(concept.object)}の{relation}に{format_phrase(concept.subject)}がある。"


def main() -> None:
    describers = {"spanish": describe_in_spanish, "japanese": describe_in_japanese}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("language", choices=describers)
    parser.add_argument("output_dir", type=Path)
    args = parser.parse_args()
    args.output_dir.mkdir(parents=True)
    splits = load_shapeworld(palette=tuple(color.rgb for color in PALETTE), background=BACKGROUND_RGB)
    for name, split in splits.items():
        concepts = filter(None, map(SpatialConcept.parse, split["description"]))
        descriptions = [describers[args.language](concept) for concept in concepts]
        translated_split = split.remove_columns(["description", "support_scenes"])
        translated_split = translated_split.add_column("description", descriptions)
        translated_split.to_parquet(args.output_dir / f"{name}.parquet")


if __name__ == "__main__":
    main()
