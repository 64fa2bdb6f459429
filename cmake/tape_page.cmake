# Joins the files of the tape's web page into one string literal, which autograd/view/page.cpp
# includes. page.html names each of the others, as @style_css@ for style.css.
set(folder ${PROJECT_SOURCE_DIR}/autograd/view/page)
foreach(name page.html style.css elements.js pictures.js graph.js detail.js player.js)
  string(REPLACE . _ variable ${name})
  file(READ ${folder}/${name} ${variable})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${folder}/${name})
endforeach()
string(CONFIGURE "${page_html}" page @ONLY)
file(CONFIGURE OUTPUT generated/tape_page.inc CONTENT "R\"html(@page@)html\"\n" @ONLY)
set_source_files_properties(autograd/view/page.cpp PROPERTIES
  INCLUDE_DIRECTORIES ${PROJECT_BINARY_DIR}/generated)
