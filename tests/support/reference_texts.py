"""The texts that are embedded and ranked, by the server and by the models' own libraries."""


def diary(days):
    crops = ("barley", "leeks", "plums", "walnuts", "hops", "radishes", "flax")
    return " ".join(
        f"On day {day} we carried {day * 7} baskets of {crops[day % 7]} to the mill."
        for day in range(days)
    )


TEXTS = {
    "word": "thanks",
    "short": "The ferry leaves at dawn, unless the harbour is closed by fog.",
    "over-128-tokens": diary(14),
    "over-256-tokens": diary(30),
    "over-512-tokens": diary(90),
    "empty": "",
    "blank": " \t\n",
    "accents": "Où est la crème brûlée? Ångström, STRASSE und Straße; cafe\u0301.",
    "chinese": "今天早上港口有雾。渡轮没有开。",
    "japanese": "霧のため、フェリーは欠航になりました。",
    "korean": "안개 때문에 배가 뜨지 않았습니다.",
    "russian": "Паром не вышел из-за тумана.",
    "arabic": "لم تغادر العبارة بسبب الضباب.",
    "hindi": "कोहरे के कारण नाव नहीं चली।",
    "emoji": "Fog again 🌫️⛴️ 👩‍👩‍👧",
    "controls": "zero\u200bwidth, a\x00null and a soft\u00adhyphen",
    "special-tokens": "Fill the [MASK] in, [SEP] then [PAD] stop.",
    "long-word": "ab" * 150,
}

DOCUMENTS = [
    "Ferries stay in port when fog cuts visibility below two hundred metres.",
    "The first boat to the island leaves at six, and the crossing takes an hour.",
    "Red lentils need no soaking, and soften in about twenty minutes.",
    "Simmer green lentils for half an hour; salt them near the end.",
    "A laptop runs hot when dust blocks its fan.",
    "Batteries last longer if they are kept away from heat.",
    "The central bank left interest rates unchanged for a third month.",
    "A goalkeeper may not pick up a deliberate pass from a team-mate.",
    "Паром не вышел из-за тумана.",
    "今天早上港口有雾。",
    "",
    # Over the model's 512 tokens, so it is cut.
    " ".join(f"On day {day} the harbour master logged fog until noon." for day in range(70)),
]
QUERIES = {
    "ferry": "why was the ferry cancelled",
    "lentils": "How long do lentils take to cook?",
    "laptop": "computer overheating",
    "football": "back-pass rule",
    "russian": "Почему не вышел паром?",
    "long": " ".join(f"Was there fog in the harbour on day {day}?" for day in range(40)),
}
