// The first words of the documents that a model writes to calibrate itself. They only have to steer the model towards
// the kinds of text that people cache.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace kvseq::calibrate {

enum class OpeningForm : uint8_t {
    text, // The model continues it.
    chat, // It is a user's message, which goes through the model's chat template.
};

struct Opening {
    OpeningForm form;
    const char *text;
};

// The openings cycle through these genres: fiction, code, chat, reference, instructions, data, chat and articles.
constexpr size_t kGenres = 8;
constexpr size_t kFictionGenre = 0;
constexpr size_t kArticleGenre = 7;

inline constexpr std::array<Opening, 48> kOpenings{{
    {OpeningForm::text, "Chapter 1\n\n\"You will not go down to the harbour tonight,\" said her aunt, and Marian"},
    {OpeningForm::text, "import os\nimport sys\n\n\nclass Scheduler:\n    \"\"\"Runs jobs in order.\"\"\"\n\n    def"},
    {OpeningForm::chat, "Plan a three-day trip to Lisbon for two people, with prices and times."},
    {OpeningForm::text, "The Battle of Kessock Bridge was fought on 14 March 1746 between"},
    {OpeningForm::text, "# Support policy\n\nYou are an agent for an online shop. Follow these rules.\n\n- Before"},
    {OpeningForm::text, "[{\"id\": \"ord_48213\", \"created\": \"2023-04-11T09:12:44Z\", \"customer\": {\"name\":"},
    {OpeningForm::chat, "A tank fills at 12 litres a minute and drains at 7. Explain how long 340 litres take."},
    {OpeningForm::text, "LONDON - Shares fell sharply on Tuesday after the central bank said"},
    {OpeningForm::text, "It was nearly dark when the old man came back.\n\"Well?\" asked Tom.\n\"Nothing,\" he"},
    {OpeningForm::text, "#include <stdio.h>\n#include <stdlib.h>\n\n/* A hash table with open addressing. */\n"},
    {OpeningForm::chat, "Write a short story about a lighthouse keeper, with plenty of dialogue."},
    {OpeningForm::text, "Helena Marsh (born 3 June 1961) is a Canadian film and stage actress. She"},
    {OpeningForm::text, "Customer: Hi, I need to change my booking.\nAgent: Of course. What is the reference?\n"},
    {OpeningForm::text, "2024-02-19 08:14:02,117 INFO server.http GET /api/v2/items/9917 200 12ms\n2024-02-19"},
    {OpeningForm::chat, "Write a Python function that merges overlapping intervals, and tests for it."},
    {OpeningForm::text, "Abstract\n\nWe study how protein folding rates depend on"},
    {OpeningForm::text, "I have often thought, since leaving that house, that my father was\nnot altogether"},
    {OpeningForm::text, "export async function loadUser(id: string): Promise<User> {\n  const response ="},
    {OpeningForm::chat, "Compare the causes of the French and the American revolutions."},
    {OpeningForm::text, "北京是一座历史悠久的城市。早在三千多年前，"},
    {OpeningForm::text, "TERMS OF SERVICE\n\n1. Definitions. In this Agreement, \"Provider\" means"},
    {OpeningForm::text, "{\"name\": \"search_orders\", \"description\": \"Find a user's orders.\", \"parameters\": {"},
    {OpeningForm::chat, "Draft an email to my landlord about a broken boiler, then make it more formal."},
    {OpeningForm::text, "Theorem 2. Let $f$ be continuous on $[a, b]$. Then"},
    {OpeningForm::text, "Once upon a time a fox and a heron lived by the same pond. One morning"},
    {OpeningForm::text, "def parse(self, text, strict=False):\n        # Split the header from the body.\n"},
    {OpeningForm::chat, "You are a careful assistant with tools. List the steps you take to refund an order."},
    {OpeningForm::text, "The second album, released in 1998, reached number 12 in the charts and"},
    {OpeningForm::text, "## Installation\n\nClone the repository and run:\n\n```sh\n"},
    {OpeningForm::text, "| Year | City | Population | Change |\n| --- | --- | --- | --- |\n| 1990 |"},
    {OpeningForm::chat, "Why is the sky blue? Answer for a child, and then for a physicist."},
    {OpeningForm::text, "La ville se réveillait lentement quand le train entra en gare. Il"},
    {OpeningForm::text, "So last weekend I finally tried to fix my bike, and honestly"},
    {OpeningForm::text, "CREATE TABLE invoices (\n  id INTEGER PRIMARY KEY,\n"},
    {OpeningForm::chat, "Here is a riddle: three boxes are all labelled wrongly. How do I relabel them?"},
    {OpeningForm::text, "The northern pike is a species of carnivorous fish found in"},
    {OpeningForm::text, "Q: How do I undo my last commit in git?\nA:"},
    {OpeningForm::text, "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n  <title>"},
    {OpeningForm::chat, "Pretend to be a ship's captain and tell me about your worst storm."},
    {OpeningForm::text, "Die Geschichte der Stadt beginnt im zwölften Jahrhundert, als"},
    {OpeningForm::text, "ACT II. SCENE I. A room in the castle.\n\nKING. What news, my lord?\n"},
    {OpeningForm::text, "package main\n\nimport (\n\t\"fmt\"\n\t\"net/http\"\n)\n\nfunc"},
    {OpeningForm::chat, "Give me five products with their prices and stock as JSON, and explain each field."},
    {OpeningForm::text, "The 2009 season was the club's 87th in the league. After losing 3-1 to"},
    {OpeningForm::text, "Minutes of the meeting of 9 October\n\nPresent: the chair, the treasurer,"},
    {OpeningForm::text, "Ingredients\n\n- 250 g flour\n- 2 eggs\n-"},
    {OpeningForm::chat, "Summarise the arguments for and against a four-day working week."},
    {OpeningForm::text, "The patient, a 58-year-old woman, presented with"},
}};

} // namespace kvseq::calibrate
