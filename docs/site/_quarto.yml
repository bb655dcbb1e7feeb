# make_site.py copies this file into _proc/, beside the pages and a sidebar.yml that it derives from them.
project:
  type: website
  output-dir: _site

metadata-files: [sidebar.yml]

website:
  title: add-nbs
  page-navigation: true
  search:
    location: sidebar
  sidebar:
    style: docked
    collapse-level: 1

execute:
  enabled: false # the pages show stored outputs

# Read Markdown as GitHub and Jupyter do, with the same anchors for headings.
from: markdown+gfm_auto_identifiers+lists_without_preceding_blankline-blank_before_header-citations-example_lists-fancy_lists-implicit_figures-subscript-superscript-raw_tex

format:
  html:
    theme: default # the others fetch their fonts from another host
    css: styles.css
    toc: true
    html-math-method: mathml
    html-table-processing: none
    tbl-colwidths: false
    highlight-style: github
    grid:
      sidebar-width: 260px
      body-width: 960px
      margin-width: 170px
