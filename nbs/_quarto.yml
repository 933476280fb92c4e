project:
  type: website

format:
  html:
    theme: default
    css: site/style.css
    include-after-body: site/search.html
    html-math-method: mathml  # the browser sets it, with no script
    toc: true
    code-overflow: wrap

website:
  title: bragi
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - index.ipynb
      - section: Guides
        expanded: true
        contents:
          - guides/tour.ipynb
          - guides/cookbook.ipynb
          - guides/dashboards.ipynb
          - guides/training.ipynb
          - guides/experiments.ipynb
          - guides/scorers.ipynb
          - guides/how_it_works.ipynb
          - guides/distribution.ipynb
      - reference.ipynb
      - figures.ipynb
      - limits.ipynb
      - section: Internals
        contents:
          - section: Top-level modules
            contents: [metric_generator.ipynb, logit_warpers.ipynb, verse_parsers.ipynb, transformer.ipynb, poem.ipynb,
              composing.ipynb, continuing.ipynb, author.ipynb, critic.ipynb, examples.ipynb,
              plots.ipynb, prompts.ipynb, chat.ipynb, loading.ipynb, settings.ipynb, storage.ipynb, errors.ipynb,
              memory.ipynb, progress.ipynb, cli.ipynb]
          - {section: Verse, contents: verse/*.ipynb}
          - {section: Constraint, contents: constraint/*.ipynb}
          - {section: Engines, contents: engines/*.ipynb}
          - {section: Decoding, contents: decoding/*.ipynb}
          - {section: Model, contents: model/*.ipynb}
          - {section: Training, contents: training/*.ipynb}
          - {section: Dashboards, contents: dashboards/*.ipynb}
          - {section: Evaluation, contents: evaluation/**/*.ipynb}
