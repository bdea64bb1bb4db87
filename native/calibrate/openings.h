// The first words of the documents that a model writes to calibrate itself. They only have to
// steer it towards the kinds of text that people cache; `chat` ones go through its template.
#pragma once

#include <array>

namespace kvseq::calibrate {

struct Opening {
    bool chat;
    const char *text;
};

// Every eighth is of much the same kind: fiction, code, chat, reference, instructions, data, chat, articles.
inline constexpr std::array<Opening, 48> kOpenings{{
    {false, "Chapter 1\n\n\"You will not go down to the harbour tonight,\" said her aunt, and Marian"},
    {false, "import os\nimport sys\n\n\nclass Scheduler:\n    \"\"\"Runs jobs in order.\"\"\"\n\n    def"},
    {true, "Plan a three-day trip to Lisbon for two people, with prices and times."},
    {false, "The Battle of Kessock Bridge was fought on 14 March 1746 between"},
    {false, "# Support policy\n\nYou are an agent for an online shop. Follow these rules.\n\n- Before"},
    {false, "[{\"id\": \"ord_48213\", \"created\": \"2023-04-11T09:12:44Z\", \"customer\": {\"name\":"},
    {true, "A tank fills at 12 litres a minute and drains at 7. Explain how long 340 litres take."},
    {false, "LONDON - Shares fell sharply on Tuesday after the central bank said"},
    {false, "It was nearly dark when the old man came back.\n\"Well?\" asked Tom.\n\"Nothing,\" he"},
    {false, "#include <stdio.h>\n#include <stdlib.h>\n\n/* A hash table with open addressing. */\n"},
    {true, "Write a short story about a lighthouse keeper, with plenty of dialogue."},
    {false, "Helena Marsh (born 3 June 1961) is a Canadian film and stage actress. She"},
    {false, "Customer: Hi, I need to change my booking.\nAgent: Of course. What is the reference?\n"},
    {false, "2024-02-19 08:14:02,117 INFO server.http GET /api/v2/items/9917 200 12ms\n2024-02-19"},
    {true, "Write a Python function that merges overlapping intervals, and tests for it."},
    {false, "Abstract\n\nWe study how protein folding rates depend on"},
    {false, "I have often thought, since leaving that house, that my father was\nnot altogether"},
    {false, "export async function loadUser(id: string): Promise<User> {\n  const response ="},
    {true, "Compare the causes of the French and the American revolutions."},
    {false, "北京是一座历史悠久的城市。早在三千多年前，"},
    {false, "TERMS OF SERVICE\n\n1. Definitions. In this Agreement, \"Provider\" means"},
    {false, "{\"name\": \"search_orders\", \"description\": \"Find a user's orders.\", \"parameters\": {"},
    {true, "Draft an email to my landlord about a broken boiler, then make it more formal."},
    {false, "Theorem 2. Let $f$ be continuous on $[a, b]$. Then"},
    {false, "Once upon a time a fox and a heron lived by the same pond. One morning"},
    {false, "def parse(self, text, strict=False):\n        # Split the header from the body.\n"},
    {true, "You are a careful assistant with tools. List the steps you take to refund an order."},
    {false, "The second album, released in 1998, reached number 12 in the charts and"},
    {false, "## Installation\n\nClone the repository and run:\n\n```sh\n"},
    {false, "| Year | City | Population | Change |\n| --- | --- | --- | --- |\n| 1990 |"},
    {true, "Why is the sky blue? Answer for a child, and then for a physicist."},
    {false, "La ville se réveillait lentement quand le train entra en gare. Il"},
    {false, "So last weekend I finally tried to fix my bike, and honestly"},
    {false, "CREATE TABLE invoices (\n  id INTEGER PRIMARY KEY,\n"},
    {true, "Here is a riddle: three boxes are all labelled wrongly. How do I relabel them?"},
    {false, "The northern pike is a species of carnivorous fish found in"},
    {false, "Q: How do I undo my last commit in git?\nA:"},
    {false, "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n  <title>"},
    {true, "Pretend to be a ship's captain and tell me about your worst storm."},
    {false, "Die Geschichte der Stadt beginnt im zwölften Jahrhundert, als"},
    {false, "ACT II. SCENE I. A room in the castle.\n\nKING. What news, my lord?\n"},
    {false, "package main\n\nimport (\n\t\"fmt\"\n\t\"net/http\"\n)\n\nfunc"},
    {true, "Give me five products with their prices and stock as JSON, and explain each field."},
    {false, "The 2009 season was the club's 87th in the league. After losing 3-1 to"},
    {false, "Minutes of the meeting of 9 October\n\nPresent: the chair, the treasurer,"},
    {false, "Ingredients\n\n- 250 g flour\n- 2 eggs\n-"},
    {true, "Summarise the arguments for and against a four-day working week."},
    {false, "The patient, a 58-year-old woman, presented with"},
}};

} // namespace kvseq::calibrate
