project:
  output-dir: _site

website:
  title: "bragi-verse"
  site-url: "/"
  description: "Make a language model write verse in an exact form: syllables, stress and rhyme."
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
